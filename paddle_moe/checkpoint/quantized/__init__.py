"""An adapter for each tool that saves quantised weights in safetensors files."""
