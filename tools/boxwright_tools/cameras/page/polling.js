// Work that repeats while a screen is on show, and rests while its tab is hidden.

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const nextVisibilityChange = () => new Promise((resolve) => addEventListener("visibilitychange", resolve, { once: true }));

// The task's signal ends with `signal`, or when the tab is hidden. A task that fails is tried again.
export async function repeat(ms, signal, task, onError = () => {}) {
  while (!signal.aborted) {
    if (document.hidden) {
      await nextVisibilityChange();
      continue;
    }
    const round = new AbortController();
    const stop = () => round.abort();
    signal.addEventListener("abort", stop, { signal: round.signal });
    addEventListener("visibilitychange", stop, { signal: round.signal });
    try {
      await task(round.signal);
    } catch (error) {
      if (!round.signal.aborted) onError(error);
    }
    stop();
    await pause(ms);
  }
}

// Gives a function that ends the signal it gave before, and gives a new one. All end with `parent`.
export function successiveSignals(parent) {
  let current = new AbortController();
  parent?.addEventListener("abort", () => current.abort());
  return () => {
    current.abort();
    current = new AbortController();
    return parent?.aborted ? parent : current.signal;
  };
}
