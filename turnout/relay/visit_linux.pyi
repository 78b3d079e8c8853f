# Its interface is C only: see visit_linux.pxd.
