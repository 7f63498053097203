"""The controller: plain state machines, and the asyncio shell that connects them to workers."""
