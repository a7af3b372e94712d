import io.opentelemetry.api.logs.Severity;
import io.opentelemetry.api.trace.Span;
import io.opentelemetry.api.trace.StatusCode;
import io.opentelemetry.api.trace.Tracer;
import io.opentelemetry.sdk.autoconfigure.AutoConfiguredOpenTelemetrySdk;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.function.IntConsumer;

/** Fails in the ways that test_sdks.py lists, and reports that with the stock SDK. */
public class Failing {
  static String missing;

  static void findAdapter(int n) {
    throw new IllegalStateException("adapter " + (17 + n) + " was not found in the registry");
  }

  static void readWeights(int n) {
    try {
      Files.readAllBytes(Path.of("/no-such-folder/shard-" + n + ".bin"));
    } catch (IOException error) {
      throw new RuntimeException("request failed", error);
    }
  }

  static void parseLimit(int n) {
    CompletableFuture.supplyAsync(() -> Integer.parseInt("many" + n)).join();
  }

  static void tokenize(int n) {
    missing.length();
  }

  static void detokenize(int n) {
    missing.length();
  }

  static void pickToken(int n) {
    new ArrayList<String>().get(n);
  }

  static void pickBlock(int n) {
    new ArrayList<String>().get(n);
  }

  static void fail(Span span, Exception error) {
    span.recordException(error).setStatus(StatusCode.ERROR);
  }

  static void work(Tracer tracer, IntConsumer step, int n) {
    Span span = tracer.spanBuilder("work").startSpan();
    try {
      step.accept(n);
    } catch (RuntimeException error) {
      fail(span, error);
      throw error;
    } finally {
      span.end();
    }
  }

  public static void main(String[] arguments) {
    var sdk = AutoConfiguredOpenTelemetrySdk.initialize().getOpenTelemetrySdk();
    var tracer = sdk.getTracer("failing");
    Map<String, IntConsumer> steps =
        Map.of(
            "findAdapter", Failing::findAdapter,
            "readWeights", Failing::readWeights,
            "parseLimit", Failing::parseLimit,
            "tokenize", Failing::tokenize,
            "detokenize", Failing::detokenize,
            "pickToken", Failing::pickToken,
            "pickBlock", Failing::pickBlock);
    for (int n = 0; n < 3; n++) {
      for (var step : steps.entrySet()) {
        Span span = tracer.spanBuilder("handle").startSpan();
        span.setAttribute("tensortap.request.id", step.getKey() + "-" + n);
        try (var scope = span.makeCurrent()) {
          try {
            work(tracer, step.getValue(), n);
          } catch (RuntimeException error) {
            fail(span, error);
            var record = sdk.getLogsBridge().get("failing").logRecordBuilder();
            record.setSeverity(Severity.ERROR).setBody("could not answer").setException(error).emit();
          }
        }
        span.end();
      }
    }
    if (arguments[0].equals("logs")) {
      sdk.getSdkLoggerProvider().forceFlush().join(60, TimeUnit.SECONDS);
    }
    sdk.getSdkTracerProvider().forceFlush().join(60, TimeUnit.SECONDS);
    sdk.close();
  }
}
