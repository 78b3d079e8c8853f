# Its interface is C only: see endpoints_linux.pxd.
