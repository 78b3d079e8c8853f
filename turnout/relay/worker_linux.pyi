# Its interface is C only: see worker_linux.pxd.
