"""HTTP: the routes for curl, the web page, and the metrics, all over the gate and handlers of api/."""
