// Runs a task for the newest state, one at a time, so that answers cannot pile up or arrive out of order.

export function latest(task, onBusy) {
  let running = null;
  let again = false;

  // With `discard`, the run under way is of no more use, and is aborted.
  return async function request({ discard = false } = {}) {
    again = true;
    if (running) return discard && running.abort();
    onBusy(true);
    try {
      while (again) {
        [again, running] = [false, new AbortController()];
        await task(running.signal, () => again);
      }
    } finally {
      running = null;
      onBusy(false);
    }
  };
}
