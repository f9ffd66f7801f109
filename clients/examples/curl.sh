#!/bin/sh
# Detect with JSON alone: sh curl.sh MODEL PICTURE [HOST:PORT]
# The body is piped, because a photo is too long for a command-line argument.
printf '{"inputs":[{"name":"image_base64","datatype":"BYTES","shape":[1,1],"data":["%s"]}]}' "$(base64 <"$2" | tr -d '\n')" | curl -sS --fail-with-body -H 'Content-Type: application/json' --data-binary @- "http://${3:-localhost:8000}/v2/models/$1/infer"
