"""When this process first imported einloom. A file that has changed since may not be the code that runs."""

import time

IMPORTED_AT = time.time()
