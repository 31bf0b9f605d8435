"""The trainers built on Megatron. They differ in where the weights lie, and where the settings."""
