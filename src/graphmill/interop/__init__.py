"""graphmill behind the interfaces of torch, PyG and Quiver."""
