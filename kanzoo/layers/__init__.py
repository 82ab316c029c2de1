"""The `nn.Module` classes, which hold parameters and call `kanzoo.ops`."""
