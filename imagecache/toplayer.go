package imagecache

// With puts one more layer on top of the image, and returns the image.
func (l *Local) With(layer LocalLayer) *Local {
	l.layers = append(l.layers, layer)
	return l
}
