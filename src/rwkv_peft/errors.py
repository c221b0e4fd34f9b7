"""The one exception that users see as a message rather than a traceback."""


class UserError(Exception):
    """A mistake that the user can fix. The message gives the cause, then the fix."""
