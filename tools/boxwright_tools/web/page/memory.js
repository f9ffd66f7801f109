// What this tab has chosen, so that it is still there after a reload or a visit to another page.
// A browser that blocks cookies blocks both kinds of storage, and the page then starts afresh.

const STORE = "pictures";
const LATEST = "latest";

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

// A photo is too large for a tab's own storage, and the store outlasts the tab. So the photo is encrypted, with a
// secret that goes when the tab does. A browser encrypts only for a page that is local or has HTTPS.
const cipher = (secret) => ({ name: "AES-GCM", iv: Uint8Array.from(secret.slice(32)) });
const keyOf = (secret, use) => crypto.subtle.importKey("raw", Uint8Array.from(secret.slice(0, 32)), "AES-GCM", false, [use]);

export async function rememberPicture(file) {
  const secret = [...crypto.getRandomValues(new Uint8Array(44))];
  remember("picture", { name: file.name, secret });
  try {
    const sealed = await crypto.subtle.encrypt(cipher(secret), await keyOf(secret, "encrypt"), await file.arrayBuffer());
    const pictures = await store();
    if (String(recall("picture").secret) !== String(secret)) return; // a later one has come meanwhile
    pictures.put(sealed, LATEST);
    pictures.transaction.commit();
  } catch {}
}

// A new tab has none, and deletes the one that an earlier tab has left.
export async function recallPicture() {
  try {
    const { name, secret } = recall("picture") ?? {};
    const pictures = await store();
    if (!secret) return await outcome(pictures.clear());
    const sealed = await outcome(pictures.get(LATEST));
    return new File([await crypto.subtle.decrypt(cipher(secret), await keyOf(secret, "decrypt"), sealed)], name);
  } catch {
    return undefined;
  }
}
