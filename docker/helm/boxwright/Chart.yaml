apiVersion: v2
name: boxwright
description: Object detectors on Triton and TensorRT
type: application
version: 0.1.0
appVersion: "0.1.0"
# For the `sleep` action of preStop hooks.
kubeVersion: ">=1.30.0-0"
