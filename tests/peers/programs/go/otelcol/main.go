// The OpenTelemetry Collector, with only the components that the tests configure.
package main

import (
	"os"

	"go.opentelemetry.io/collector/component"
	"go.opentelemetry.io/collector/confmap"
	"go.opentelemetry.io/collector/confmap/provider/fileprovider"
	"go.opentelemetry.io/collector/exporter/otlpexporter"
	"go.opentelemetry.io/collector/exporter/otlphttpexporter"
	"go.opentelemetry.io/collector/otelcol"
	"go.opentelemetry.io/collector/processor/batchprocessor"
	"go.opentelemetry.io/collector/receiver/otlpreceiver"
	"go.opentelemetry.io/collector/service/telemetry/otelconftelemetry"
)

func byType[F component.Factory](factories ...F) map[component.Type]F {
	found := map[component.Type]F{}
	for _, factory := range factories {
		found[factory.Type()] = factory
	}
	return found
}

func main() {
	var settings otelcol.CollectorSettings
	settings.BuildInfo = component.NewDefaultBuildInfo()
	settings.ConfigProviderSettings.ResolverSettings = confmap.ResolverSettings{
		ProviderFactories: []confmap.ProviderFactory{fileprovider.NewFactory()},
		DefaultScheme:     "file",
	}
	settings.Factories = func() (otelcol.Factories, error) {
		return otelcol.Factories{
			Receivers:  byType(otlpreceiver.NewFactory()),
			Processors: byType(batchprocessor.NewFactory()),
			Exporters:  byType(otlpexporter.NewFactory(), otlphttpexporter.NewFactory()),
			Telemetry:  otelconftelemetry.NewFactory(),
		}, nil
	}
	if otelcol.NewCommand(settings).Execute() != nil {
		os.Exit(1)
	}
}
