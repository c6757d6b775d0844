package setup

import (
	"context"
	"path/filepath"
	"slices"
)

// desktopSystem has the programs that E2B's desktop SDKs run, which start all of them themselves, and a few applications.
var desktopSystem = system{
	suite: debian12,
	packages: slices.Concat(corePackages, []string{
		"xvfb", "x11-utils", "x11-xserver-utils", "xdotool", "scrot", "xclip", "xdg-utils", "libgtk-3-bin", "x11vnc", "novnc", "net-tools",
		"xfce4-session", "xfwm4", "xfdesktop4", "xfce4-panel", "xfce4-appfinder", "dbus-x11", "desktop-file-utils",
		"librsvg2-common", "tango-icon-theme", "fonts-dejavu-core", "fonts-liberation2",
		"thunar", "xfce4-terminal", "mousepad", "firefox-esr",
	}),
	commands: []string{powerCommands, "ln -s /usr/share/novnc /opt/noVNC", plainDesktop, quietFirefox},
}

// plainDesktop turns off the compositor and the wallpaper, which cost time without a GPU and make screenshots and streams larger.
const plainDesktop = `sed -i 's/^use_compositing=true/use_compositing=false/' /usr/share/xfwm4/defaults
cat >/etc/xdg/xfce4/xfconf/xfce-perchannel-xml/xfce4-desktop.xml <<'XML'
<?xml version="1.0" encoding="UTF-8"?>
<channel name="xfce4-desktop" version="1.0">
  <property name="backdrop" type="empty">
    <property name="screen0" type="empty">
      <property name="monitorscreen" type="empty">
        <property name="workspace0" type="empty">
          <property name="color-style" type="int" value="0"/>
          <property name="image-style" type="int" value="0"/>
          <property name="last-image" type="string" value="/usr/share/backgrounds/xfce/xfce-blue.jpg"/>
        </property>
      </property>
    </property>
  </property>
</channel>
XML`

// quietFirefox keeps the pages and questions of a first run, which every sandbox would get, from covering the page that was asked for.
const quietFirefox = `mkdir -p /etc/firefox/policies
cat >/etc/firefox/policies/policies.json <<'JSON'
{"policies": {"OverrideFirstRunPage": "", "SkipTermsOfUse": true, "DontCheckDefaultBrowser": true, "DisableTelemetry": true}}
JSON`

// FetchDesktop builds the root filesystem of the template desktop into dir, unless it is there.
func (d Debian) FetchDesktop(ctx context.Context, dir string) error {
	return d.fetchSystem(ctx, filepath.Join(dir, DesktopFile), desktopSystem)
}
