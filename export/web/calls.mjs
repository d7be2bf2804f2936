// Lets a page and its worker call each other.

/** Answers the calls at `port` with the methods of `own`, in turn. Returns a function that calls the other end. */
export function connect(port, own) {
  const waiting = new Map();
  let count = 0;
  let turn = Promise.resolve();
  let failure;

  async function answer({ id, name, values }) {
    try {
      port.postMessage({ id, result: await own[name](...values) });
    } catch (error) {
      port.postMessage({ id, error: String(error.message ?? error) });
    }
  }

  port.onmessage = ({ data }) => {
    if (data.name) return void (turn = turn.then(() => answer(data)));
    const { resolve, reject } = waiting.get(data.id);
    waiting.delete(data.id);
    if ("error" in data) reject(new Error(data.error));
    else resolve(data.result);
  };
  port.onerror = (event) => {
    failure = new Error(event.message ?? "worker.mjs did not start. Serve it from the page's own site, as JavaScript.");
    waiting.forEach(({ reject }) => reject(failure));
  };
  return (name, ...values) =>
    new Promise((resolve, reject) => {
      if (failure) throw failure;
      waiting.set(++count, { resolve, reject });
      const bitmaps = values.filter((value) => value instanceof ImageBitmap);
      port.postMessage({ id: count, name, values }, bitmaps);
    });
}
