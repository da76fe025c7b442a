"""Arrow Flight SQL, for the stock ADBC and JDBC drivers.

The server keeps nothing between calls. A connection's settings travel in its headers, and a
statement's text and parameters in its handle or ticket. So nothing expires, leaks or is lost in a
restart. None of these grants anything: every call is judged by the token that it brings.
"""
