# Its interface is C only: see doors_linux.pxd.
