apiVersion: v2
name: prefixgate
description: A multi-tenant prefix-caching gateway for LLM inference
type: application
version: 0.2.0
appVersion: 0.2.0
# The gateways' preStop hook is the sleep action, which is on by default from 1.30.
kubeVersion: ">=1.30.0-0"
