# Its interface is C only: see connection_linux.pxd.
