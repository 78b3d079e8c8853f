# Its interface is C only: see admission_linux.pxd.
