"""The layout operations, the plan and the safetensors writer."""
