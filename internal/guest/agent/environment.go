package agent

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"

	"agentenv/internal/guest"
)

const (
	// pathVariable carries PATH past /etc/profile, which resets it in the login shells that the SDKs use.
	pathVariable    = "AGENTENV_PATH"
	pathProfileFile = "/etc/profile.d/00-agentenv.sh"
)

func imageVariables(root guest.Root) map[string]string {
	env := map[string]string{"PATH": guest.DefaultPath}
	for _, pair := range root.Env {
		if name, value, ok := strings.Cut(pair, "="); ok {
			env[name] = value
		}
	}
	return env
}

// environment builds a command's variables. Later sources win.
func (a *agent) environment(acct account, requested map[string]string) map[string]string {
	root, sandbox := a.defaults()
	image := imageVariables(root)
	env := map[string]string{"HOME": acct.home, "USER": acct.name, "LOGNAME": acct.name, "HOSTNAME": hostname}
	maps.Copy(env, image)
	maps.Copy(env, sandbox)
	maps.Copy(env, requested)
	if env["PATH"] != guest.DefaultPath || image["PATH"] != guest.DefaultPath {
		env[pathVariable] = env["PATH"]
	}
	return env
}

// pathProfile is a script that gives a login shell its command's PATH. One that su or sshd has started
// lacks the variable, and gets the image's PATH.
func pathProfile(root guest.Root) string {
	script := fmt.Sprintf("if [ -n \"${%[1]s-}\" ]; then\n  export PATH=\"$%[1]s\"\n", pathVariable)
	if path := imageVariables(root)["PATH"]; path != guest.DefaultPath {
		script += "else\n  export PATH='" + strings.ReplaceAll(path, "'", `'\''`) + "'\n"
	}
	return script + "fi\n"
}

// updatePathProfile follows a build that has changed PATH. A script that the user has removed stays away.
func updatePathProfile(root guest.Root) {
	if old, err := os.ReadFile(pathProfileFile); err == nil && string(old) != pathProfile(root) {
		_ = os.WriteFile(pathProfileFile, []byte(pathProfile(root)), 0o644) // on a full disk the old one serves
	}
}

// findProgram locates a command as a shell would.
func findProgram(name, path string) (string, error) {
	if name == "/bin/bash" {
		// The SDKs ask for bash whatever the image has.
		if _, err := os.Stat(name); err != nil {
			if found, err := findProgram("bash", path); err == nil {
				return found, nil
			}
			return "/bin/sh", nil
		}
	}
	if strings.Contains(name, "/") {
		return name, nil
	}
	for _, dir := range filepath.SplitList(path) {
		if info, err := os.Stat(filepath.Join(dir, name)); err == nil && !info.IsDir() && info.Mode()&0o111 != 0 {
			return filepath.Join(dir, name), nil
		}
	}
	return "", fmt.Errorf("%q was not found in PATH", name)
}
