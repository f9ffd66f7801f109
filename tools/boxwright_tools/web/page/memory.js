// What this tab has chosen, so that it is still there after a reload or a visit to another page.
// A browser that blocks cookies blocks both kinds of storage, and the page then starts afresh.

const STORE = "pictures";

export function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(name));
  } catch {
    return null;
  }
}

export function remember(name, value) {
  try {
    sessionStorage.setItem(name, JSON.stringify(value));
  } catch {}
}

const outcome = (request) =>
  new Promise((resolve, reject) => Object.assign(request, { onsuccess: () => resolve(request.result), onerror: reject }));

async function store() {
  const opening = indexedDB.open("boxwright");
  opening.onupgradeneeded = () => opening.result.createObjectStore(STORE);
  return (await outcome(opening)).transaction(STORE, "readwrite").objectStore(STORE);
}

// A photo is too large for a tab's own storage. Only the latest is kept, under a key that only its tab knows.
export async function rememberPicture(file) {
  const key = crypto.getRandomValues(new Uint32Array(2)).join("-");
  remember("picture", key);
  try {
    const pictures = await store();
    pictures.clear();
    pictures.put(file, key);
    pictures.transaction.commit();
  } catch {}
}

// A new tab has none, and deletes the one that an earlier tab has left.
export async function recallPicture() {
  try {
    const key = recall("picture");
    const pictures = await store();
    return await outcome(key ? pictures.get(key) : pictures.clear());
  } catch {
    return undefined;
  }
}
