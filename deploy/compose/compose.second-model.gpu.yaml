# Puts the second model on the GPU that compose.gpu.yaml gives the first. It goes after both files.
services:
  second-worker:
    extends: {file: compose.gpu.yaml, service: worker}
