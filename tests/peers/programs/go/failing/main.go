// Fails in the ways that test_sdks.py lists, and reports that with the stock SDK.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"strconv"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/exporters/otlp/otlplog/otlploggrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/log"
	sdklog "go.opentelemetry.io/otel/sdk/log"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
)

type model struct{ name string }

var (
	tracer  trace.Tracer
	logger  log.Logger
	missing *model
)

func findAdapter(n int) error {
	return fmt.Errorf("adapter %d was not found in the registry", 17+n)
}

func readWeights(n int) error {
	_, err := os.ReadFile(fmt.Sprintf("/no-such-folder/shard-%d.bin", n))
	return fmt.Errorf("request failed: %w", err)
}

func parseLimit(n int) error {
	_, err := strconv.Atoi(fmt.Sprintf("many%d", n))
	return fmt.Errorf("request failed: %w", err)
}

func tokenize(int) error   { return errors.New(missing.name) }
func detokenize(int) error { return errors.New(missing.name) }

func pickToken(n int) error {
	return errors.New(make([]string, n)[2*n+1])
}

func pickBlock(n int) error {
	return errors.New(make([]string, n)[2*n+1])
}

func fail(span trace.Span, err error) {
	span.RecordError(err, trace.WithStackTrace(true))
	span.SetStatus(codes.Error, err.Error())
}

func work(ctx context.Context, step func(int) error, n int) (err error) {
	ctx, span := tracer.Start(ctx, "work")
	defer span.End()
	defer func() {
		var record log.Record
		if recovered := recover(); recovered != nil {
			err = recovered.(error)
			record.AddAttributes(attribute.String("exception.stacktrace", string(debug.Stack())))
		}
		record.SetSeverity(log.SeverityError)
		record.SetBody(attribute.StringValue("could not answer"))
		record.SetErr(err)
		logger.Emit(ctx, record)
		fail(span, err)
	}()
	return step(n)
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func main() {
	root := context.Background()
	spanExporter, err := otlptracegrpc.New(root)
	check(err)
	logExporter, err := otlploggrpc.New(root)
	check(err)
	traces := sdktrace.NewTracerProvider(sdktrace.WithBatcher(spanExporter))
	logs := sdklog.NewLoggerProvider(sdklog.WithProcessor(sdklog.NewBatchProcessor(logExporter)))
	tracer, logger = traces.Tracer("failing"), logs.Logger("failing")

	steps := map[string]func(int) error{
		"findAdapter": findAdapter, "readWeights": readWeights, "parseLimit": parseLimit,
		"tokenize": tokenize, "detokenize": detokenize,
		"pickToken": pickToken, "pickBlock": pickBlock,
	}
	for n := range 3 {
		for name, step := range steps {
			id := attribute.String("tensortap.request.id", fmt.Sprintf("%s-%d", name, n))
			ctx, span := tracer.Start(root, "handle", trace.WithAttributes(id))
			fail(span, work(ctx, step, n))
			span.End()
		}
	}
	if os.Args[1] == "logs" {
		check(logs.Shutdown(root))
	}
	check(traces.Shutdown(root))
	check(logs.Shutdown(root))
}
