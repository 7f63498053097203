"""What the controller and the workers say to each other. Nothing here does I/O.

A new command touches four places: its class in `commands.py`, the code that issues it, a handler in
`worker/handlers.py`, and one in `simulator/recording/handlers.py`.

A *definition* is a command that stores an op, a function, a group or a recording on the workers,
and its *spec* is what it stores. A *layout* is a mesh's arrangement as it is sent to workers, and a
*meta* is a tensor's shape, strides, dtype and type of device.
"""
