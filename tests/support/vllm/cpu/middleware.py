"""An operator's own middleware."""


async def stamp(request, call_next):
    response = await call_next(request)
    response.headers["x-operator"] = "yes"
    return response
