"""The rows and headers of each kind of result, as types. Workers never import them: they lack msgspec."""
