# Its interface is C only: see pump_linux.pxd.
