package daemon

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	sd "github.com/coreos/go-systemd/v22/daemon"

	"agentenv/httpapi"
	"agentenv/internal/egress"
	"agentenv/internal/localrpc"
	"agentenv/internal/records"
	"agentenv/internal/sandbox"
	"agentenv/internal/settings"
)

const reloadAdvice = "run systemctl daemon-reload, then systemctl restart agentenv.socket agentenv-store"

// Notify tells systemd something, if it is listening.
func Notify(state string) { _, _ = sd.SdNotify(false, state) }

// extendTimeout gives a unit that is starting or stopping the time for one more sandbox, so that its limit grows with the work.
func extendTimeout() { Notify(fmt.Sprint("EXTEND_TIMEOUT_USEC=", (10 * time.Minute).Microseconds())) }

// DropIns carries the settings that systemd has to know into the units.
func DropIns(s *settings.Settings) (map[string]string, error) {
	units := map[string]string{}
	if s.Has("listen") {
		address, err := net.ResolveTCPAddr("tcp", s.Listen)
		if err != nil {
			return nil, err
		}
		listen := address.String()
		if address.IP == nil {
			listen = strconv.Itoa(address.Port)
		}
		units["agentenv.socket"] = fmt.Sprintf("[Socket]\nFreeBind=yes\nListenStream=\nListenStream=%s\nListenStream=%s/%s.sock\n", listen, settings.DefaultRunDir, AdminRole)
	}
	if s.Has("data_dir") {
		dir := strings.ReplaceAll(filepath.Clean(s.DataDir), "%", "%%")
		mounts := fmt.Sprintf("[Unit]\nRequiresMountsFor=\"%[1]s\"\n[Service]\nEnvironment=\"DATA_DIR=%[1]s\"\n", dir)
		units["agentenv-store.service"] = mounts  // any path option would give it mounts of its own
		units["agentenv-egress.service"] = mounts // it has no files
		for _, unit := range []string{"agentenv", "agentenv-images", "agentenv-volumes", "agentenv-setup", "agentenv-setup-docker", "agentenv-boot"} {
			units[unit+".service"] = mounts + fmt.Sprintf("ReadWritePaths=\"-%s\"\n", dir)
		}
	}
	return units, nil
}

// feedWatchdog tells systemd that the server lives each time that it has answered a real request.
func feedWatchdog(ctx context.Context, config *settings.Settings) {
	limit, _ := sd.SdWatchdogEnabled(false)
	if limit == 0 {
		return
	}
	client := &http.Client{Transport: localrpc.Transport(config.Socket(AdminRole))}
	for ; ctx.Err() == nil; time.Sleep(limit / 4) {
		summary, err := askAlive(ctx, client)
		if err == nil {
			Notify(sd.SdNotifyWatchdog + "\nSTATUS=" + summary)
		} else if ctx.Err() == nil {
			slog.Error("the server does not answer its own request", "error", err)
		}
	}
}

func askAlive(ctx context.Context, client *http.Client) (summary string, err error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://localhost"+httpapi.AdminAlive, nil)
	if err != nil {
		return "", err
	}
	resp, err := client.Do(req)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return "", errors.New(resp.Status)
	}
	err = json.NewDecoder(resp.Body).Decode(&summary)
	return summary, err
}

// NeededAtBoot reports whether the API service should start without waiting for a request:
// to enforce the deadlines of sandboxes, or to attend to a bucket or a cluster.
func NeededAtBoot(config *settings.Settings) (bool, error) {
	path := config.Data(RecordsFile)
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	db, err := records.Open(path)
	if errors.Is(err, records.ErrLocked) { // it is running already
		return false, nil
	}
	if err != nil {
		return false, err
	}
	hasSandboxes, err := sandbox.AnyOnRecord(db)
	return hasSandboxes || config.S3.URL != "", errors.Join(err, db.Close())
}

// PauseAtShutdown pauses the running sandboxes. The API service has stopped by then, so nothing can start another.
func PauseAtShutdown(ctx context.Context, config *settings.Settings) error {
	s := &server{settings: config, adapters: Adapters{Broker: &egress.Broker{Dial: unixDialer(config.Socket(EgressRole))}}}
	if err := s.open(ctx, s.openData, s.openSlots, s.openNode); err != nil {
		return err
	}
	defer s.close()
	slog.Info("pausing the running sandboxes", "count", s.count(sandbox.Running))
	return s.node.Bulk.Interrupt(ctx)
}
