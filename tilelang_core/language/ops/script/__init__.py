"""What kernels and their helpers have kept from TVM's script language."""
