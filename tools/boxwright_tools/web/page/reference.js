// The OpenAPI description, laid out for reading.

import { byId, element } from "./dom.js";

function typeOf(schema) {
  if (schema.$ref) return schema.$ref.split("/").pop();
  if (schema.anyOf) return schema.anyOf.map(typeOf).join(" or ");
  if (schema.items) return `list of ${typeOf(schema.items)}`;
  return schema.enum?.join(", ") ?? schema.format ?? schema.type;
}

function meaning(schema, description = schema.description ?? "") {
  const limits = "maximum" in schema ? ` from ${schema.minimum} to ${schema.maximum}` : "";
  const type = typeOf(schema) + limits + ("default" in schema ? `, default ${schema.default}` : "");
  return [description, " ", element("code", { className: "quiet" }, type)];
}

function table(title, rows) {
  const cells = rows.flatMap(([term, text]) => [element("dt", {}, term), element("dd", {}, ...text)]);
  return rows.length ? [element("h3", {}, title), element("dl", {}, ...cells)] : [];
}

const card = (title, ...parts) => element("section", { className: "card" }, element("h2", {}, title), ...parts);
const rows = (entries, text) => Object.entries(entries ?? {}).map(([term, value]) => [term, text(value)]);

const { paths, components } = await (await fetch("openapi.json")).json();
for (const [path, methods] of Object.entries(paths)) {
  for (const [method, { summary, parameters = [], requestBody, responses }] of Object.entries(methods)) {
    byId("reference").append(
      card(
        `${method.toUpperCase()} ${path}`,
        element("p", {}, `${summary}.`),
        ...table("Parameters", parameters.map(({ name, schema, description }) => [name, meaning(schema, description)])),
        ...table("Body", rows(requestBody?.content, ({ schema }) => [schema.description])),
        ...table("Responses", rows(responses, ({ description }) => [description])),
      ),
    );
  }
}
for (const [name, { properties }] of Object.entries(components.schemas)) {
  byId("reference").append(card(name, ...table("Keys", rows(properties, meaning))));
}
