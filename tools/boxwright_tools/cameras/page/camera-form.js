// The form that adds a camera, changes its settings or removes it.

import { byId, element } from "../page/dom.js";
import { fill, link, offer, openDialog } from "./parts.js";
import * as service from "./service.js";
import { capital } from "./wording.js";

const NAME_TAKEN = 412;
const WHOLE_PICTURE_TASKS = ["classify", "text", "embedding"]; // which find nothing to track
const WITH_LOGIN = /^(\w+:\/\/)([^/:]*):([^/]*)@/;

const dialog = byId("camera-dialog");
const form = byId("camera-form");
const fields = form.elements;

// With no camera, it adds one.
export function openCameraForm(camera) {
  form.reset();
  fill(byId("camera-title"), camera ? "Camera settings" : "Add a camera");
  fill(byId("camera-submit"), camera ? "Save" : "Add");
  fields.name.disabled = Boolean(camera); // its history goes by its name
  byId("camera-remove").hidden = !camera;
  for (const key of ["name", "url", "classes"]) fields[key].value = camera?.[key] ?? "";
  fields.user.placeholder = fields.password.placeholder = camera?.url.includes("***") ? "Unchanged" : "If it has one";
  fill(byId("camera-fault"), readOnlyNote());
  askAboutRemoval(false);
  offerModels(camera?.model);
  loadLabels();

  form.onsubmit = (event) => {
    event.preventDefault();
    attempt(() => save(camera));
  };
  byId("removal-yes").onclick = () =>
    attempt(async () => {
      await service.removeCamera(camera.name);
      return link("cameras");
    });
  openDialog(dialog);
}

export function readOnlyNote() {
  const { editable, file } = service.known.status;
  return editable ? "" : `${file} is read-only, so changes cannot be saved from here. Edit that file instead.`;
}

async function offerModels(chosen) {
  const usual = service.known.status.model;
  const list = (names) => offer(fields.model, names, chosen, usual ? `Default (${usual})` : "");
  list([]);
  const models = await service.models().catch(() => []); // a camera can be added while the server is away
  list(models.filter((model) => !WHOLE_PICTURE_TASKS.includes(model.task)).map((model) => model.name));
}

async function save(camera) {
  const name = camera?.name ?? fields.name.value.trim();
  liftLogin();
  const settings = {
    ...(camera && (await service.camera(name))),
    url: addressWithLogin(),
    model: fields.model.value || undefined,
  };
  // Untouched, it keeps the form that it has in the file.
  const classes = fields.classes.value.trim();
  if (classes !== String(camera?.classes ?? "")) settings.classes = classes || undefined;
  await service.saveCamera(name, settings, { isNew: !camera });
  return link("camera", { camera: name });
}

// The change gives the address to go to.
async function attempt(change) {
  if (form.ariaBusy === "true") return;
  form.ariaBusy = true;
  try {
    const destination = await change();
    await service.refresh();
    dialog.close();
    location.hash = destination;
  } catch (error) {
    fill(byId("camera-fault"), error.status === NAME_TAKEN ? "Another camera has that name." : capital(error.message));
  } finally {
    form.ariaBusy = false;
  }
}

// A password that comes inside the address is moved to where it cannot be read.
function liftLogin() {
  const address = fields.url.value.trim();
  const [, , user, password] = WITH_LOGIN.exec(address) ?? [];
  if (password === undefined || password === "***") return;
  [fields.user.value, fields.password.value] = [user, password].map(unescaped);
  fields.url.value = address.replace(WITH_LOGIN, "$1");
}

function unescaped(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text; // its % is only a character
  }
}

function addressWithLogin() {
  const address = fields.url.value.trim();
  const login = [fields.user.value.trim(), fields.password.value].map(encodeURIComponent).join(":");
  return login === ":" ? address : address.replace(/^(\w+:\/\/)([^/]*@)?/, `$1${login}@`);
}

function askAboutRemoval(asking) {
  byId("removal").hidden = !asking;
  byId("camera-actions").hidden = asking;
  byId(asking ? "removal-no" : "camera-remove").focus();
}

// The labels of every model, as suggestions for the fields that take them.
export async function loadLabels() {
  const labels = new Set((await service.models().catch(() => [])).flatMap((model) => model.labels));
  fill(byId("labels"), ...[...labels].map((value) => element("option", { value })));
  return [...labels];
}

fields.url.onchange = liftLogin;
fields.url.oninput = (event) => event.inputType === "insertFromPaste" && liftLogin();
fields.password.oninput = () => (fields.user.required = fields.password.value !== "");
byId("camera-remove").onclick = () => askAboutRemoval(true);
byId("removal-no").onclick = () => askAboutRemoval(false);
dialog.onclose = () => {
  fields.password.value = "";
  fields.user.required = false;
};
