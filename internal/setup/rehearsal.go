package setup

import _ "embed"

// DesktopRehearsal is the ready command of the template desktop.
//
//go:embed rehearsal.sh
var DesktopRehearsal string
