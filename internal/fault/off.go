//go:build !faults

// Package fault names the steps at which a test can make an operation fail or its process die.
// They exist only in a build with the tag faults.
package fault

import "net/http"

// Point is one step.
type Point struct{}

// New declares a point. It must be called as a package's variables are initialised, so that a test can list them all.
func New(string) Point { return Point{} }

// Reach returns the error that the step is to fail with, if any.
func (Point) Reach() error { return nil }

// Serve adds the call that lists and arms the points.
func Serve(*http.ServeMux) {}
