"""The layers that `overhead` puts around a call."""
