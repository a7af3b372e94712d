#!/bin/sh
# Builds one of the programs that `make test-peers` and `make bench` talk to.
# Usage: install-peers.sh DIRECTORY PEER
set -eu

peer=$2
programs=$PWD/tests/peers/programs
mkdir -p "$1/bin"
top=$(cd "$1" && pwd)

need() {
    command -v "$1" >/dev/null 2>&1 || { echo "Installing $peer needs $2 on PATH." >&2; exit 1; }
}

# Each in a module of its own, so that it gets the dependencies that its makers chose.
go_tool() {
    need go "Go 1.26 or later"
    echo "module peer" >go.mod
    go get -tool "$1@$2" 2>get.log || { cat get.log >&2; exit 1; }
    go build -o "$top/bin/" "$1"
}

echo "Installing $peer into $1. The first time takes a few minutes."
rm -rf "${top:?}/$peer"
mkdir "$top/$peer"
cd "$top/$peer"

case $peer in
jaeger)
    go_tool github.com/jaegertracing/jaeger/cmd/jaeger v1.75.0 # the module's name for Jaeger 2.12
    ;;
victoria-logs)
    go_tool github.com/VictoriaMetrics/VictoriaLogs/app/victoria-logs v1.52.2
    ;;
go)
    need go "Go 1.26 or later"
    cp -R "$programs/go/." .
    go mod tidy 2>tidy.log || { cat tidy.log >&2; exit 1; }
    go build -o "$top/bin/" ./otelcol ./failing
    ;;
java)
    need mvn Maven
    need javac "a JDK, 17 or later,"
    cp -R "$programs/java/." .
    mvn -B -q org.apache.maven.plugins:maven-dependency-plugin:3.11.0:copy-dependencies \
        -DoutputDirectory=lib
    javac -cp 'lib/*' Failing.java
    ;;
javascript)
    need npm "Node.js 20 or later, with npm,"
    cp -R "$programs/javascript/." .
    npm install --loglevel=error --ignore-scripts --no-audit --no-fund --no-update-notifier
    ;;
*)
    echo "No such peer: $peer" >&2
    exit 2
    ;;
esac
touch installed
