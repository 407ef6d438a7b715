apiVersion: v2
name: sluicegate
description: A standalone inference gateway for vLLM, SGLang and llama.cpp
version: 0.1.0
appVersion: 0.1.0
