package cli

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"agentenv/httpapi"
	"agentenv/internal/auth"
	"agentenv/internal/dashboard"
)

func uiCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use: "ui", Short: "Print a link that signs in to the dashboard once", Args: cobra.NoArgs,
		Long: "Print a link that signs in to the dashboard once, within ten minutes, with the rights of E2B_API_KEY.\n" +
			"On the host without that variable, it makes a key for the purpose, which expires with the session.",
	}
	key := auth.Key{Name: "agentenv ui"}
	cmd.Flags().StringVar(&key.Team, "team", auth.DefaultTeam, "on the host, the `team` to sign in to")
	cmd.Flags().StringVar((*string)(&key.Role), "role", string(auth.Admin), "on the host, the `role`: admin, member or read-only")
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		ctx, api := cmd.Context(), a.api()
		base, request := api.base, map[string]string{}
		if api.base == a.admin().base {
			if base, request["keyID"], err = keyForDashboard(ctx, api, key); err != nil {
				return err
			}
		} else if cmd.Flags().Changed("team") || cmd.Flags().Changed("role") {
			return errors.New("with E2B_API_KEY, the team and the role are the key's")
		}
		signIn, err := post[httpapi.SignIn](ctx, api, httpapi.SignInCodesPath, request)
		if err == nil {
			fmt.Printf("%s%s/#%s\n", base, dashboard.Path, signIn.Code) // a browser sends no fragment, so no log has it
		}
		return err
	}
	return cmd
}

func keyForDashboard(ctx context.Context, admin *client, key auth.Key) (base, id string, err error) {
	at, err := publicAddress(ctx, admin)
	if err != nil {
		return "", "", err
	}
	if base = "http://" + at.address; at.domain != "" {
		base = "https://api." + at.domain
	}
	key.ExpiresAt = time.Now().Add(auth.CodeLife + auth.SessionLife).UTC()
	made, err := post[httpapi.NewKey](ctx, admin, keysPath, key)
	return base, made.ID, err
}
