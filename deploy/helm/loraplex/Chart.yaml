apiVersion: v2
name: loraplex
description: An inference server for one base model and thousands of LoRA adapters
type: application
version: 0.2.0
# gRPC probes and unhealthyPodEvictionPolicy are on by default from here.
kubeVersion: ">=1.27.0-0"
