// Joins the parts: a change of model, picture or settings asks the gateway again, and its answer is shown.

import * as camera from "./camera.js";
import * as gateway from "./gateway.js";
import * as memory from "./memory.js";
import * as models from "./models.js";
import * as pictures from "./pictures.js";
import * as problem from "./problem.js";
import * as results from "./results.js";
import * as settings from "./settings.js";
import * as snippets from "./snippets.js";
import * as viewer from "./viewer.js";

const megabytes = (bytes) => `${(bytes / 1e6).toLocaleString("en")} MB`;

let setup, newestFile, picture, answer;

const request = gateway.latest(detect, (busy) => {
  viewer.setBusy(busy);
  results.offerDownloads(busy ? null : answer);
});

async function detect(signal, isOutdated) {
  const model = models.chosen();
  if (!model) return;
  const clearProblem = problem.clearLater();
  try {
    const parameters = await settings.parameters();
    signal.throwIfAborted();
    const frame = camera.isOn() && (await camera.frame());
    const subject = frame ? await pictures.load(frame) : picture;
    snippets.show(model.name, subject?.file.name ?? "street.jpg", parameters);
    if (!subject) return clearProblem();
    const found = await gateway.detect(model.name, subject.file, parameters, signal);
    const drawnByGateway = () => gateway.drawn(model.name, subject.file, parameters);
    Object.assign(found, { task: model.task, parameters, drawnByGateway });
    const present = () => {
      signal.throwIfAborted();
      clearProblem();
      show(subject, found);
    };
    if (pictures.fits(subject, found)) present();
    if (await pictures.matchServer(subject, found, model.name, signal)) present();
    if (camera.isOn()) {
      viewer.setBusy(false);
      request();
    }
  } catch (error) {
    if (isOutdated()) return;
    show(picture, null);
    // A wrong setting should not end the video.
    if (error instanceof settings.SettingError) return problem.show(error.title, error.message);
    if (error.status !== 400) camera.stop();
    const tooMany = /^tile_size \d+ (cuts .*)/.exec(error.message);
    if (tooMany) problem.show("Those tiles are too small", `That size ${tooMany[1]}.`);
    else problem.showError(error);
  }
}

function show(shownPicture, shownAnswer, options) {
  const replaced = picture !== shownPicture && picture;
  [picture, answer] = [shownPicture, shownAnswer];
  if (picture) viewer.show(picture, answer, options);
  results.show(answer);
  if (replaced) replaced.bitmap?.close();
}

async function open(file) {
  camera.stop();
  if (pictures.isVideo(file)) {
    const command = `boxwright detect ${models.chosen()?.name ?? "MODEL"} VIDEO -o out.mp4`;
    return problem.show("That is a video", `This page takes pictures. For a video, run \`${command}\`.`);
  }
  if (file.size > setup?.max_body_bytes) {
    const sizes = `It has ${megabytes(file.size)}, and the gateway takes ${megabytes(setup.max_body_bytes)}`;
    return problem.show("That file is too large", `${sizes}. Raise that with \`--max-body-bytes\`.`);
  }
  newestFile = file;
  const loaded = await pictures.load(file).catch(() => null);
  if (file !== newestFile) return;
  if (!loaded) return problem.show("That could not be read", "It may be a folder. Bring one picture.");
  if (models.chosen()) problem.clear();
  else connect();
  memory.rememberPicture(loaded.file);
  show(loaded, null, { afresh: true });
  request({ discard: true });
}

function useModel() {
  if (models.chosen()) settings.adopt(models.chosen(), setup);
  show(picture, null);
  request({ discard: true });
}

async function connect() {
  try {
    if (!setup) {
      setup = await gateway.setup();
      viewer.useSkeleton(setup.skeleton);
      const openSample = pictures.offerSamples(setup.samples, open);
      memory.recallPicture().then((earlier) => newestFile ?? (earlier ? open(earlier) : openSample()));
    }
    if (models.list(await gateway.models())) useModel();
    else request();
    if (!models.chosen()) {
      const advice = "Add one with `boxwright build SOURCE --name NAME`. This page will pick it up.";
      problem.show("The server has no model that takes pictures", advice, { passing: true });
    } else if (!picture) problem.clear();
  } catch (error) {
    models.showUnknown();
    problem.showError(error);
  }
}

pictures.onFile(open);
camera.onStart(() => request({ discard: true }));
models.onChange(useModel);
settings.onChange(request);
problem.onRetry(connect);
// Someone who comes back from a terminal may have built a model.
addEventListener("focus", () => models.chosen() && gateway.models().then((served) => served.length && models.list(served) && useModel(), () => {}));
results.show(null);
connect();
