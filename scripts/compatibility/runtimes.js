// Runs one case in a JavaScript runtime. Reads {runtime, case} as JSON from standard input, and
// prints the first output as a flat list.

import { once } from "node:events";
import { createReadStream, readFileSync } from "node:fs";
import { createServer } from "node:http";
import { basename, dirname, join } from "node:path";
import { json } from "node:stream/consumers";
import { fileURLToPath } from "node:url";

// Also runs in the browser, so it refers to nothing outside itself.
async function runSession({ module, model, feeds }) {
  const ort = await import(module);
  const session = await ort.InferenceSession.create(model, { logSeverityLevel: 4 });
  const toTensor = ({ type, data, dims }) =>
    new ort.Tensor(type, type === "int64" ? data.map(BigInt) : data, dims);
  const outputs = await session.run(
    Object.fromEntries(Object.entries(feeds).map(([name, array]) => [name, toTensor(array)])),
  );
  return Array.from(outputs[session.outputNames[0]].data);
}

async function runInBrowser({ graph, feeds, browser_path }) {
  const { chromium } = await import("playwright-core");
  const library = dirname(fileURLToPath(import.meta.resolve("onnxruntime-web")));
  const server = createServer(({ url }, response) => {
    if (url === "/model.onnx") return createReadStream(graph).pipe(response);
    if (!url.startsWith("/ort")) return response.setHeader("Content-Type", "text/html").end();
    response.setHeader("Content-Type", url.endsWith(".wasm") ? "application/wasm" : "text/javascript");
    response.end(readFileSync(join(library, basename(url))));
  }).listen(0, "127.0.0.1");
  await once(server, "listening");
  const browser = await chromium.launch({ executablePath: browser_path, args: ["--disable-quic"] });
  try {
    const page = await browser.newPage();
    await page.goto(`http://127.0.0.1:${server.address().port}/`);
    return await page.evaluate(runSession, { module: "/ort.wasm.min.mjs", model: "/model.onnx", feeds });
  } finally {
    await browser.close();
    server.close();
  }
}

async function runTransformersJs({ directory, feeds, token_ids, dtype }) {
  const { AutoModel, AutoModelForCausalLM, Tensor, env } = await import("@huggingface/transformers");
  env.allowRemoteModels = false;
  const toTensor = (data, dims) => new Tensor("int64", data.map(BigInt), dims);
  if (!token_ids) {
    const model = await AutoModel.from_pretrained(directory, { dtype });
    const inputs = Object.entries(feeds).map(([name, { data, dims }]) => [name, toTensor(data, dims)]);
    return Array.from((await model(Object.fromEntries(inputs))).last_hidden_state.data);
  }
  // Forces the last token after the others, so that the second step's logits come from the cache.
  const model = await AutoModelForCausalLM.from_pretrained(directory, { dtype });
  const [prompt, steps] = [token_ids.slice(0, -1), []];
  const forceToken = (_, logits) => {
    steps.push(Array.from(logits.data));
    logits.data[token_ids.at(-1)] = 1e9;
    return logits;
  };
  await model.generate({
    input_ids: toTensor(prompt, [1, prompt.length]),
    attention_mask: toTensor(prompt.map(() => 1), [1, prompt.length]),
    max_new_tokens: 2,
    logits_processor: [forceToken],
  });
  return steps[1];
}

const RUNTIMES = {
  node: ({ graph, feeds }) => runSession({ module: "onnxruntime-node", model: graph, feeds }),
  browser: runInBrowser,
  "transformers-js": runTransformersJs,
};

const { runtime, ...testCase } = await json(process.stdin);
try {
  console.log(JSON.stringify(await RUNTIMES[runtime](testCase)));
} catch (error) {
  console.error(String(error));
  process.exitCode = 1;
}
