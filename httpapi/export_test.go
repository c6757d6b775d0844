package httpapi

// Route lets the tests outside the package go by the table of routes.
type Route struct{ Method, Path string }

func exported(routes []route) []Route {
	return renderAll(routes, func(rt route) Route { return Route{rt.method, rt.path} })
}

func (a *API) Routes() []Route      { return exported(a.routes()) }
func (a *API) AdminRoutes() []Route { return exported(adminRoutes{}.routes()) }
func (a *API) ForgetFailures()      { a.throttle.failures = limiters{} }
