"""Many processes and hosts, through torch.distributed: groups, launching, joint saves."""
