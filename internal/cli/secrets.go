package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"agentenv/httpapi"
)

func secretPath(name string) string { return "/secrets/" + url.PathEscape(name) }

// readSecretValue never takes an argument, which the shell's history and ps would show.
func readSecretValue() (string, error) {
	var raw []byte
	var err error
	if isTerminal(os.Stdin) {
		fmt.Fprint(os.Stderr, "Value: ")
		raw, err = term.ReadPassword(int(os.Stdin.Fd()))
		fmt.Fprintln(os.Stderr)
	} else {
		raw, err = io.ReadAll(io.LimitReader(os.Stdin, 1<<19)) // the server refuses far less
	}
	value := strings.TrimSpace(strings.TrimPrefix(string(raw), "\ufeff"))
	switch {
	case err != nil:
		return "", err
	case value == "":
		return "", errors.New("the value is empty; type it, or give it on standard input")
	case !utf8.ValidString(value) || strings.Contains(value, "\x00"):
		return "", errors.New("the value is not text in UTF-8")
	}
	return value, nil
}

func secretCommand(a *app) *cobra.Command {
	set := &cobra.Command{
		Use: "set NAME", Short: "Make a secret or give it a new value, from standard input, and print its placeholder", Args: cobra.ExactArgs(1),
		Example: `  agentenv secret set openai < key.txt`,
	}
	random := set.Flags().Bool("randomized", false, "give a new secret a placeholder that cannot be guessed from its name")
	set.RunE = func(cmd *cobra.Command, args []string) error {
		value, err := readSecretValue()
		if err != nil {
			return err
		}
		req := httpapi.SecretValue{Name: args[0], Value: &value}
		if cmd.Flags().Changed("randomized") {
			req.RandomizedPlaceholder = random
		}
		s, err := post[httpapi.Secret](cmd.Context(), a.api(), secretPath(args[0]), req)
		if refusal, ok := errors.AsType[*httpapi.Error](err); ok && refusal.Code == http.StatusNotFound {
			s, err = post[httpapi.Secret](cmd.Context(), a.api(), "/secrets", req)
		}
		if err == nil {
			fmt.Println(s.Placeholder)
		}
		return err
	}
	ls := &cobra.Command{Use: "ls", Short: "List secrets, without their values", Args: cobra.NoArgs}
	form := addListFlags(ls)
	ls.RunE = func(cmd *cobra.Command, _ []string) error {
		list, err := getAll[httpapi.Secret](cmd.Context(), a.api(), "/secrets", url.Values{})
		if err != nil {
			return err
		}
		return printList(form, "NAME,VERSION,UPDATED,PLACEHOLDER", list, func(s httpapi.Secret) []any {
			return []any{s.Name, s.CurrentVersion, localTime(s.UpdatedAt), s.Placeholder}
		})
	}
	return parentCommand("secret", "Set, list and delete the secrets for header rules", set, ls,
		a.eachCommand("rm", "Delete secrets by their names or IDs", func(c *client, ctx context.Context, name string) error {
			return c.do(ctx, http.MethodDelete, secretPath(name), nil)
		}))
}
