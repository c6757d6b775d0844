package mcpgateway

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"agentenv/internal/durable"
	"agentenv/internal/pace"
)

const (
	configDir     = "/etc/" + Name
	planFile      = "servers.json"
	tokenFile     = ".token"
	tokenVariable = "GATEWAY_ACCESS_TOKEN"
	statusPath    = "/status"
	// launchPatience leaves a slow guest some of the 60 s that the SDKs give a launch.
	launchPatience = 45 * time.Second
	pollInterval   = 200 * time.Millisecond
)

var tokenText = regexp.MustCompile(`^[[:graph:]]{1,1000}$`)

// Gateway has the program's commands.
type Gateway struct {
	version, configDir, workDir, address string

	env      []string
	log      io.Writer
	patience time.Duration
	// service makes the daemon "restart" or "stop".
	service func(ctx context.Context, verb string) error
}

// New returns the gateway of the guest that it runs in.
func New(version string) *Gateway {
	return &Gateway{
		version: version, configDir: configDir, workDir: "/var/lib/" + Name, address: ":50005",
		env: os.Environ(), log: os.Stderr, patience: launchPatience, service: systemctl,
	}
}

func systemctl(ctx context.Context, verb string) error {
	if out, err := exec.CommandContext(ctx, "systemctl", verb, unitName).CombinedOutput(); err != nil {
		return fmt.Errorf("systemctl %s %s: %w: %s", verb, unitName, err, bytes.TrimSpace(out))
	}
	return nil
}

// plan is what Launch leaves for the daemon, in a file that only root can read.
type plan struct {
	Servers []spec `json:"servers"`
	// Env has the sandbox's variables, which a service does not get by itself.
	Env []string `json:"env"`
}

func (g *Gateway) variable(name string) string {
	for _, pair := range g.env {
		if value, ok := strings.CutPrefix(pair, name+"="); ok {
			return value
		}
	}
	return ""
}

func (g *Gateway) inherited() []string {
	return slices.DeleteFunc(slices.Clone(g.env), func(pair string) bool { return strings.HasPrefix(pair, tokenVariable+"=") })
}

func (g *Gateway) catalog() *catalog {
	return &catalog{url: cmp.Or(g.variable(catalogVariable), dockerCatalog), dir: filepath.Join(g.workDir, "catalog")}
}

func (g *Gateway) token() (string, error) {
	token, err := os.ReadFile(filepath.Join(g.configDir, tokenFile))
	if err == nil && !tokenText.Match(token) {
		err = fmt.Errorf("%s/%s has no token", g.configDir, tokenFile)
	}
	return string(token), err
}

// Launch checks a config, and has the daemon run it in place of any other. It fails if a server does, but does not outwait a slow one.
func (g *Gateway) Launch(ctx context.Context, config string) error {
	deadline := time.Now().Add(g.patience)
	token := g.variable(tokenVariable)
	if !tokenText.MatchString(token) {
		return fmt.Errorf("%s must have the token that clients are to send: up to 1,000 ASCII characters without spaces", tokenVariable)
	}
	catalog := g.catalog()
	specs, err := parseConfig(config, func(name string) ([]entry, error) { return catalog.lookUp(ctx, name) })
	if err != nil {
		return err
	}
	data, err := json.Marshal(plan{Servers: specs, Env: g.inherited()})
	if err == nil {
		err = os.MkdirAll(g.configDir, 0o700)
	}
	if err != nil {
		return err
	}
	planPath, tokenPath := filepath.Join(g.configDir, planFile), filepath.Join(g.configDir, tokenFile)
	err = errors.Join(durable.WriteFile(tokenPath, []byte(token), 0o600), durable.WriteFile(planPath, data, 0o600))
	if err == nil {
		err = g.service(ctx, "restart")
	}
	if err == nil {
		if err = g.awaitServers(ctx, deadline); err != nil {
			err = errors.Join(err, g.service(context.WithoutCancel(ctx), "stop"))
		}
	}
	if err != nil {
		return errors.Join(err, os.RemoveAll(planPath), os.RemoveAll(tokenPath))
	}
	return nil
}

func (g *Gateway) awaitServers(ctx context.Context, deadline time.Time) error {
	// The last answer stands if the next is late, as it can be while an installation has the CPU.
	var starting []string
	for {
		statuses, err := g.statuses(ctx)
		if err == nil {
			starting = nil
		}
		for _, s := range statuses {
			if err := s.startError(); err != nil {
				return err
			}
			if s.Starts == 0 {
				starting = append(starting, s.Name)
			}
		}
		switch late := time.Now().After(deadline); {
		case err == nil && len(starting) == 0:
			return nil
		case late && len(starting) > 0:
			fmt.Fprintf(g.log, "Still starting: %s. Requests wait for that.\n", strings.Join(starting, ", "))
			return nil
		case late:
			return err
		case !pace.Sleep(ctx, pollInterval):
			return ctx.Err()
		}
	}
}

func (g *Gateway) statuses(ctx context.Context) (statuses []serverStatus, err error) {
	token, err := g.token()
	if err != nil {
		return nil, fmt.Errorf("the gateway has not been launched, or you are not root: %w", err)
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://127.0.0.1"+g.address[strings.LastIndex(g.address, ":"):]+statusPath, nil)
	if err != nil {
		return nil, err
	}
	request.Header.Set("Authorization", "Bearer "+token)
	response, err := http.DefaultClient.Do(request)
	if err == nil {
		defer response.Body.Close()
		err = json.NewDecoder(response.Body).Decode(&statuses)
	}
	if err != nil {
		return nil, fmt.Errorf("the daemon does not answer, and journalctl -u %s may say why: %w", Name, err)
	}
	return statuses, nil
}

// Status prints the state of each server.
func (g *Gateway) Status(ctx context.Context, w io.Writer) error {
	statuses, err := g.statuses(ctx)
	for _, s := range statuses {
		switch {
		case s.Running && s.Starts > 1:
			fmt.Fprintf(w, "%s: running, started %d times\n", s.Name, s.Starts)
		case s.Running:
			fmt.Fprintf(w, "%s: running\n", s.Name)
		case s.Failure == "":
			fmt.Fprintf(w, "%s: starting\n", s.Name)
		default:
			fmt.Fprintf(w, "%s: down: %s\n", s.Name, s.Failure)
		}
	}
	return err
}
