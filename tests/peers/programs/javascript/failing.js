// Fails in the ways that test_sdks.py lists, and reports that with the stock SDK.
const fs = require("node:fs/promises");
const { trace, SpanStatusCode } = require("@opentelemetry/api");
const { logs, SeverityNumber } = require("@opentelemetry/api-logs");
const { NodeSDK } = require("@opentelemetry/sdk-node");

const sdk = new NodeSDK();
sdk.start();
const tracer = trace.getTracer("failing");
let missing;

function findAdapter(n) {
  throw new Error(`adapter ${17 + n} was not found in the registry`);
}

async function readWeights(n) {
  try {
    await fs.readFile(`/no-such-folder/shard-${n}.bin`);
  } catch (cause) {
    throw new Error(`request failed: ${cause.message}`, { cause });
  }
}

function parseLimit(n) {
  BigInt(`many${n}`);
}

const tokenize = () => missing.length;
const detokenize = () => missing.length;
const pickToken = (n) => new Array(-1 - n);
const pickBlock = (n) => new Array(-1 - n);

function fail(span, error) {
  span.recordException(error);
  span.setStatus({ code: SpanStatusCode.ERROR, message: error.message });
}

function work(step, n) {
  return tracer.startActiveSpan("work", async (span) => {
    try {
      await step(n);
    } catch (error) {
      fail(span, error);
      throw error;
    } finally {
      span.end();
    }
  });
}

async function main() {
  const steps = [findAdapter, readWeights, parseLimit, tokenize, detokenize, pickToken, pickBlock];
  for (let n = 0; n < 3; n++) {
    for (const step of steps) {
      const attributes = { "tensortap.request.id": `${step.name}-${n}` };
      await tracer.startActiveSpan("handle", { attributes }, async (span) => {
        await work(step, n).catch((exception) => {
          fail(span, exception);
          const record = { severityNumber: SeverityNumber.ERROR, body: "could not answer" };
          logs.getLogger("failing").emit({ ...record, exception });
        });
        span.end();
      });
    }
  }
  const providers = {
    logs: logs.getLoggerProvider(),
    spans: trace.getTracerProvider().getDelegate(),
  };
  await providers[process.argv[2]].forceFlush();
  await sdk.shutdown();
}

main();
