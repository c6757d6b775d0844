package vmunit

import (
	"context"
	"errors"
)

// ErrNoVersion means that the host does not have the version of the VMM that a snapshot needs.
var ErrNoVersion = errors.New("that version of the VMM is not installed")

// Probe returns the identity of the VMM, or says what to do to get one.
func (p *Pool) Probe(ctx context.Context) (Identity, error) {
	identity, _, err := p.probe(ctx)
	return identity, err
}

func (p *Pool) probe(ctx context.Context) (Identity, Program, error) {
	p.mu.Lock()
	identity, found := p.identity, p.program
	p.mu.Unlock()
	if found != nil {
		return identity, *found, nil
	}
	identity, program, err := p.Driver.Probe(ctx)
	if err != nil {
		return identity, program, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.identity = identity
	p.program = &program
	return identity, program, nil
}

// ProbeAgain makes new VMs run on a VMM that has just been installed.
func (p *Pool) ProbeAgain(ctx context.Context) error {
	p.mu.Lock()
	p.program = nil
	p.mu.Unlock()
	_, err := p.Probe(ctx)
	return err
}

// programOf returns a version of the VMM, and whether idle slots have that one.
func (p *Pool) programOf(ctx context.Context, version string) (program Program, current bool, err error) {
	identity, program, err := p.probe(ctx)
	if err != nil || version == "" || version == identity.Version {
		return program, true, err
	}
	program, found := p.Driver.FindVersion(ctx, version)
	if !found {
		err = ErrNoVersion
	}
	return program, false, err
}
