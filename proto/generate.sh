#!/usr/bin/env bash
# Writes the Python stubs into core/, or into the folder given.
#
# Stubs refuse a grpcio or protobuf older than their generator, so this uses the oldest generator
# that pyproject.toml supports, in an environment of its own.
set -euo pipefail
cd "$(dirname "$0")/.."
out=${1:-core}
tools=.tools/protos

if [ ! -x $tools/bin/protoc-gen-mypy ]; then
    python3 -m venv $tools
    $tools/bin/pip install --quiet grpcio-tools==1.68.0 mypy-protobuf==3.6.0
fi
PATH=$tools/bin:$PATH $tools/bin/python -m grpc_tools.protoc --proto_path=proto \
    --python_out="$out" --grpc_python_out="$out" \
    --mypy_out=quiet:"$out" --mypy_grpc_out=quiet:"$out" \
    proto/prefixgate/v1/*.proto proto/prefixgate/internal/v1/*.proto
