package agent

import (
	"context"
	"net"
	"net/http"
	"strconv"
	"sync"
	"time"
)

// pickUpLimit is how long a connection waits for the host, which may have stopped serving its port.
const pickUpLimit = 30 * time.Second

// hostPorts are the ports on loopback whose connections the host answers.
type hostPorts struct {
	relay func(http.ResponseWriter, *http.Request, net.Conn)

	mu      sync.Mutex
	waiting map[int]chan net.Conn
}

func (h *hostPorts) listen(ctx context.Context, port int) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.waiting[port] != nil {
		return nil
	}
	l, err := new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort("127.0.0.1", strconv.Itoa(port)))
	if err != nil {
		return err
	}
	waiting := make(chan net.Conn)
	h.waiting[port] = waiting
	go func() {
		for {
			conn, err := l.Accept()
			if err != nil { // out of descriptors or memory, which may pass
				time.Sleep(time.Second)
				continue
			}
			select {
			case waiting <- conn:
			case <-time.After(pickUpLimit):
				reset(conn)
			}
		}
	}()
	return nil
}

func (h *hostPorts) accept(w http.ResponseWriter, r *http.Request) {
	port, _ := strconv.Atoi(r.URL.Query().Get("port"))
	h.mu.Lock()
	waiting := h.waiting[port]
	h.mu.Unlock()
	if waiting == nil {
		http.Error(w, "the agent does not listen on that port", http.StatusNotFound)
		return
	}
	select {
	case conn := <-waiting:
		h.relay(w, r, conn)
	case <-r.Context().Done():
	}
}
