# Its interface is C only: see pipes_linux.pxd.
